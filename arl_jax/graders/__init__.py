"""Graders: functions that judge what a model wrote."""
