"""Shows what the compiler made of a model, where its time goes, and whether it is right. The commands use it."""
