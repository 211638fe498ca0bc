"""Circuit -> Program: lowering and fusion. Pure, and free of tensors."""
