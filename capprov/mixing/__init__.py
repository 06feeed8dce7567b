"""The mathematics of forecasts and training mixtures, and the formats in which trainers read them."""
