"""The English word lists behind grading and spans. Words are in lower case, with no apostrophe."""

from functools import lru_cache

from dateutil.parser import parserinfo
from text_to_num import text2num


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = _set("a an the")
COPULAS = _set("is are was were")
AUXILIARIES = COPULAS | _set(
    "am be been being do does did has have had can could will would shall should may might must isnt "
    "arent wasnt werent dont doesnt didnt"
)
QUESTION_WORDS = _set("what which who whom whose when where why how")
PREPOSITIONS = _set(
    "of in on at by for from to with as into onto about after before during between among through over "
    "above below beneath under near around against within without since until than per via upon across along "
    "behind out off up"
)
CONJUNCTIONS = _set("and or but nor because while although though whereas if that so")
PRONOUNS = _set(
    "i im it its he she they we you his her their our your my him them me us this these those there"
)
FUNCTION_WORDS = (
    ARTICLES
    | AUXILIARIES
    | QUESTION_WORDS
    | PREPOSITIONS
    | CONJUNCTIONS
    | PRONOUNS
    | _set("s both also not no any some each other such very then either neither ever still too many much")
)
# These stand for something that was named before.
POINTERS = _set(
    "he she it they him her them his its their this these those same former latter aforementioned"
)
QUESTION_OPENERS = QUESTION_WORDS | AUXILIARIES | _set("whats whos name identify") - _set("be being may will")
# Before a colon, these open the parts of a prompt.
QUESTION_LABELS = _set(
    "q question user human input instruction problem query prompt task text context passage statement sentence "
    "options choices"
)
ANSWER_LABELS = _set("a answer assistant ai output response solution") | {"final answer", "short answer"}
# A sentence with one of these is about the task, and not about the subject.
TASK_WORDS = _set(
    "i im you your me my we let please thanks thank hello hi answer answers question questions reply respond "
    "response explain explanation step briefly brief concise quiz trivia examples complete"
)

# Words that introduce an answer and are no part of it.
FILLERS = _set(
    "answer correct sure certainly course okay ok well think believe guess say probably maybe perhaps "
    "possibly likely actually currently originally primarily mainly commonly widely generally typically "
    "usually often approximately roughly called named known located situated born here means refers "
    "stands unfortunately honestly hmm indeed undoubtedly specifically particularly"
)
# Nouns that only lead to the noun asked for: "what kind of bird".
LIGHT_NOUNS = _set("name names type types kind kinds sort form one ones")
# Lower-case words that may stand inside a name.
NAME_LINKS = _set("of the de del della der den di da do dos du la le el al van von bin ibn y s v vs")
# Before a name, these make it another name: South Sudan is not Sudan.
NAME_CHANGERS = _set("new north south east west northern central latin equatorial")
ABBREVIATIONS = _set(
    "st mt ft dr mr mrs ms jr sr prof gen lt col capt sgt adm rev inc ltd co corp bros vs vol"
)
COMPARATIVES = _set(
    "more most less fewer first last earlier later older younger longer shorter larger smaller bigger "
    "taller higher lower farther further closer oldest youngest"
)
# Verbs that their ending does not give away.
VERBS = _set(
    "wrote written write writes sang sung sing sings won win wins made make makes gave given give gives "
    "took taken take takes became become becomes began begun begin begins came come comes went gone go "
    "goes got get gets built led held holds found fell fallen ran runs said says told drew drawn flew "
    "sold bought fought taught spoke spoken speak speaks saw seen met lost left sent shot set born known "
    "grew grown broke beat stood play plays die dies live lives start starts mean means belong belongs "
    "stand stands own owns use uses appear appears include includes contain contains lie lies flows "
    "affects happen happens occur occurs fight produce serve join marry release publish represent "
    "represents describes serves produces connects separates"
)
# After "who", these are followed by a title.
TITLE_VERBS = _set("wrote sang sings sung sing composed directed recorded played plays play")

# Before a name, these say what a person is and not who.
TITLES = _set(
    "mr mrs ms miss dr doctor prof professor sir dame lord lady president king queen prince princess emperor "
    "pope saint st general captain admiral jr sr"
)
# Before a noun, these name no other kind of it.
PLAIN_ADJECTIVES = _set(
    "common official national professional domestic domesticated modern standard ordinary"
)
# Words that a place's name may go without: the Danube is the river Danube.
PLACE_KINDS = _set("river mount mt mountain mountains lake ocean sea island islands desert")
REGION_KINDS = _set("county province state region district territory prefecture oblast borough")
# With one of these in the question, "Brooklyn, Kings" may be an address whose later part is the answer.
PLACE_QUESTIONS = REGION_KINDS | _set("where located situated born town place island area")
NAME_ENDINGS = _set("jr sr inc ltd")
# By the stem of the word in full.
UNITS = {
    f"{prefix}{unit}": f"{prefix_letter}{letter}"
    for prefix, prefix_letter in (("", ""), ("kilo", "k"), ("centi", "c"), ("milli", "m"))
    for unit, letter in (("metr", "m"), ("meter", "m"), ("gram", "g"), ("litr", "l"), ("liter", "l"))
} | {"feet": "ft", "foot": "ft", "pound": "lb", "avenu": "ave", "street": "st"}
VERDICTS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
NEGATIONS = _set("not never neither nor cannot isnt arent wasnt werent dont doesnt didnt hasnt havent cant")

MONTHS = {form.lower(): forms[-1].lower() for forms in parserinfo.MONTHS for form in forms}


@lru_cache(maxsize=2**16)
def is_number(word: str) -> bool:
    """Whether the word spells a count. The library would also read "o" and "hundreds"."""
    try:
        text2num(word, "en")
    except ValueError:
        return False
    return word != "o" and not word.endswith("s")
