"""What every back end offers, the back ends that generate no code, and falling back."""
