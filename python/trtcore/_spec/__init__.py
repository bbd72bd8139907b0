"""What a user asks for and is told: inputs, options, the form of a call, and the report."""
