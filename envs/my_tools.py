"""A tool and a grader for the tasks in my_tasks.csv. See tasks.md."""

import datetime
import re


def add_days(date: datetime.date, days: int) -> str:
  """Gives the date that is some days after another.

  Args:
    date: The first date, as YYYY-MM-DD.
    days: How many days later. Negative for earlier.
  """
  return (date + datetime.timedelta(days)).isoformat()


def last_date(response: str, answer: str) -> bool:
  """Whether the last date in the response is the answer."""
  return re.findall(r"\d{4}-\d\d-\d\d", response)[-1:] == [answer]
