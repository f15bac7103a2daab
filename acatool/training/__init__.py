"""The one loop, with the recipes, devices and run folders that it works with."""
