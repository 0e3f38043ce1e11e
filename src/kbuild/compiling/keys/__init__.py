"""What a result rests on, before and after the compile."""
