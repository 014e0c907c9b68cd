"""LoRA adapters on a network. Their files are the business of `zoo.peft_format`."""
