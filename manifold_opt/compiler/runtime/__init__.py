"""What every back end offers, and the two that need no compiler."""
