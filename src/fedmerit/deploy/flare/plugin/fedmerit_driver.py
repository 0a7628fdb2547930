"""FLARE's processes import every file of this folder when they look for drivers."""

from fedmerit.deploy.flare import driver

driver.use()
