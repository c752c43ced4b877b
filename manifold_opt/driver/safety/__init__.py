"""The safety nets, which compare what was recorded or derived with the user's own functions."""
