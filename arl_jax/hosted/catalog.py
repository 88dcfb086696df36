"""The built-in hosted environments. Each is imported when it is first used."""

BUILT_IN = {
  "alfworld-v0": "alfworld:AlfWorld",
  "code-v0": "code:Code",
  "coq-v0": "coq:Coq",
  "dialogue-v0": "dialogue:Dialogue",
  "function_calls-v0": "function_calls:FunctionCalls",
  "gem-v0": "gym_text:Gem",
  "gymnasium-v0": "gym_text:GymText",
  "hosted_guess-v0": "guess:HostedGuess",
  "maths-v0": "maths:Maths",
  "miniwob-v0": "miniwob:MiniWob",
  "openenv-v0": "openenv:OpenEnv",
  "reasoning_gym-v0": "reasoning_gym:ReasoningGym",
  "repository-v0": "repository:Repository",
  "scienceworld-v0": "scienceworld:ScienceWorld",
  "sql-v0": "sql:Sql",
  "tasks-v0": "tasks:Tasks",
  "textcraft-v0": "textcraft:TextCraft",
  "wiki_search-v0": "wiki_search:WikiSearch",
}
"""For each name, its `module:Class` within this package."""
