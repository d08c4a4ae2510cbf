"""warmroute. Every module in this package is internal and may change in any release."""
