"""Every private name of Lightning that sparkgap uses, by subject. The tests in tests/contracts pin their behaviour."""
