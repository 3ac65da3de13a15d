"""The likelihood of data with missing values."""
