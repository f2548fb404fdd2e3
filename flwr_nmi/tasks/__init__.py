"""What each kind of output means, and how two models' outputs are compared."""
