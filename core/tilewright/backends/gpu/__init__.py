"""What GPU backends share: templates, lowering and a printer for C-like languages. Plugins add the devices."""
