"""What the engines' populations share: sizes of units, non-normal shapes and Likert items."""
