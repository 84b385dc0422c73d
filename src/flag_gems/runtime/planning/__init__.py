"""From the metadata of a call to a plan: its operands, the builder that planners fill, and kernel variants."""
