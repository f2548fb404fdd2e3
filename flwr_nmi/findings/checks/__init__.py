"""Named checks: each is a small rule that gives a cause, a sentence and its evidence."""
