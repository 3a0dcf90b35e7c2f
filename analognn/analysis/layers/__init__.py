"""Which layer suffers most from its hardware."""
