"""The types that describe what a user asks for and gets back: inputs, options, the form of a call, and the report."""
