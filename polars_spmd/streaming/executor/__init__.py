"""The query pipeline: plans a query, schedules its stages and commits its sinks."""
