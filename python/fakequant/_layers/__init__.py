"""One quantizer and one prepared layer, in any framework."""
