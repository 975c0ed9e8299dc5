"""PEFT adapters, which store the rope settings that they were trained with."""
