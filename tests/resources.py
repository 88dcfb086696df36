"""Things that tests use from outside the repository, skipping where they are absent."""

import functools
import pathlib

import huggingface_hub
import pytest

ROOT = pathlib.Path(__file__).resolve().parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GPT2 = "openai-community/gpt2"


def shared(name):
  """A path in the folder of reference data that lies beside the checkout."""
  path = ROOT.parent / "shared" / name
  if not path.exists():
    pytest.skip(f"../shared/{name} is not here")
  return path


@functools.cache
def _unreachable(name):
  try:
    huggingface_hub.hf_hub_download(name, "config.json")
  except OSError as error:
    return type(error).__name__
  return None


def hub(name):
  """The name of a model that can be downloaded."""
  if reason := _unreachable(name):
    pytest.skip(f"{name} cannot be downloaded ({reason})")
  return name
