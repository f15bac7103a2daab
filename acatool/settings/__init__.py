"""What a user asks for, as typed values: options, recipes and their one merge."""
