"""The checks of `explain` that run the model. `--static` leaves them out."""
