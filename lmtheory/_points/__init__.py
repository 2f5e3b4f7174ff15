"""What regression and classification share: one transformer, its training, and predictors."""
