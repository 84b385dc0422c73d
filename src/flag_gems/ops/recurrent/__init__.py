"""The cells of recurrent networks."""
