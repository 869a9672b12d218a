"""What is built on the compiler: tuning, inspection, exports, kernel libraries and the commands."""
