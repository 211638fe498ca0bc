"""Circuit -> Program: lowering and fusion. Pure, cached, and free of tensors."""
