from tests import encoders
from tests.families import Family

FAMILIES = [
    Family("mllama", encoders.write_mllama, encoders.mllama_oracle, encoders.mllama_prompts),
    Family("bart", encoders.write_bart, encoders.bart_oracle, encoders.bart_prompts),
]
