"""What each feature does to a request."""

from stateline import StructuredOutputsParams
from tests.encoders import IMAGE, picture
from tests.frontend.tiny_tokenizers import EOS
from tests.qwen_images import with_images
from tests.together.scenario import (
    LETTERS,
    NEVER_SAMPLED,
    POISON,
)

SAME_IMAGE = picture(12, 8, seed=99)


def options(**choices):
    """Pass SamplingParams one of the listed values of each option."""

    def choose(request, rng):
        request.options |= {name: rng.choice(values) for name, values in choices.items()}

    return choose


def sample(request, rng):
    request.options |= {"temperature": 1, "seed": rng.randrange(100), "top_k": rng.choice([0, 2])}


def several_choices(request, rng):
    sample(request, rng)
    request.options["n"] = rng.randint(2, 3)


def stop_at_a_string(request, rng):
    stops = [bytes(rng.choices(LETTERS, k=size)).decode() for size in (2, 2, 3)]
    request.options |= {"stop": stops, "max_tokens": 12}
    request.use_letters()
    sample(request, rng)


def stop_at_a_token(request, rng):
    """The stop may come inside accepted drafts: of n-grams in the prompt, or of a draft model."""
    request.options |= {"min_tokens": rng.choice([0, 0, 3]), "max_tokens": 12}
    if rng.random() < 0.5:
        request.use_letters()
        request.append(rng.choices(LETTERS, k=12))
        request.options["stop_token_ids"] = [rng.choice(LETTERS)]
    else:
        request.options |= {
            "stop_token_ids": rng.sample(range(128), 64),
            "logit_bias": NEVER_SAMPLED,
        }


def follow_a_grammar(request, rng):
    form = StructuredOutputsParams(regex="(a[bc]){5}")
    request.options |= {"structured_outputs": form, "ignore_eos": False, "max_tokens": 12}
    request.allowed = dict(enumerate([LETTERS[:1], LETTERS[1:]] * 5 + [[EOS]]))


def think_within_a_budget(request, rng):
    budget = request.options["thinking_token_budget"] = rng.randint(0, 6)
    request.options["max_tokens"] = budget + 10
    request.use_letters()
    request.append(b"<think>")
    request.allowed = {place: [token] for place, token in enumerate(b"</think>", budget)}


def ban_words(request, rng):
    """The letter "a" is never banned, so some letter is always left."""
    words = [bytes([*rng.choices(LETTERS, k=size), rng.choice(b"bc")]) for size in (1, 1, 2, 3)]
    request.options["bad_words"] = [word.decode() for word in words]
    request.use_letters()


def allow_a_few_tokens(request, rng):
    request.options["allowed_token_ids"] = [*LETTERS[:2], *rng.sample(range(128), 5)]


def prioritise(request, rng):
    request.arguments["priority"] = rng.choice([-1, 1, 2])


def use_an_adapter(request, rng):
    request.adapter = rng.randrange(2)


def show_the_same_image(request, rng):
    """The text before it differs, so its features are cached where its prefix isn't."""
    if not request.prompt.get("multi_modal_data", {}).get("image"):
        token_ids = [*rng.choices(range(128), k=rng.randint(0, 3)), IMAGE]
        request.prompt |= with_images(token_ids + request.prompt["prompt_token_ids"], SAME_IMAGE)


def meet_a_nan(request, rng):
    request.append([POISON, *LETTERS[: rng.randint(0, 3)]])
    request.fails = True


def abort(request, rng):
    request.abort_after = rng.randint(1, 8)
