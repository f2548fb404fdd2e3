"""A round from replies to a report, and all that is carried to the next."""
