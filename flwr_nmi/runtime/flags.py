"""Check the options that are on or off."""


def check_flags(**flags: object) -> None:
    """Raise `ValueError` for anything but a bool. Text such as "false" would count as true."""
    for name, value in flags.items():
        if value not in (True, False):
            raise ValueError(f"{name} must be True or False; got {value!r:.60}")
