"""Do the bands and the alerts say what is true? See docs/validation.md."""
