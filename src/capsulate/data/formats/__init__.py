"""Reading image files of every format with the values that they hold. `opening.open_image` chooses the reader."""
