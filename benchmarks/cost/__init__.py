"""What a step costs on a card, counted in its compiled programs. It needs no card."""
