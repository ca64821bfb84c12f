// Stands in for MLX's header: ../../../../maths.h already has the bfloat overloads.
