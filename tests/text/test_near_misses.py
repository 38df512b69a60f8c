"""Lists of guesses, and names and terms that are nearly the gold."""

import pytest

from anchorlens.text.grading import grade

CAPITAL = "What is the capital of Australia?"
LISTS = [
    "{}, {}, {}",
    "{}, {}, or {}.",
    "{}, {} and {}",
    "{} or {} or {}",
    "{}/{}/{}",
    "{}; {}; {}",
    "{} - {} - {}",
    "{}? {}? {}?",
    "It is one of {}, {} and {}.",
    "{}\n{}\n{}",
    "- {}\n- {}\n- {}",
    "1. {}\n2. {}\n3. {}",
    "1) {} 2) {} 3) {}",
    "It could be {}, {}, {}.",
    "Possible answers:\n* {}\n* {}\n* {}",
    '["{}", "{}", "{}"]',
]


@pytest.mark.parametrize(
    ("question", "gold", "others"),
    [
        (CAPITAL, "Canberra", ["Sydney", "Perth"]),
        ("Who wrote Emma?", "Jane Austen", ["Charles Dickens", "H. G. Wells"]),
        ("In what year did Apollo 11 land?", "1969", ["1968", "1970"]),
        ("How many legs does a spider have?", "8", ["6", "10"]),
        ("In what country is Lima?", "Peru", ["Chile", "Costa Rica"]),
        ("In what city was Ada King born?", "London", ["Leeds", "Bath"]),
        ("When did Apollo 11 land?", "20 July 1969", ["July 4, 1968", "May 2, 1970"]),
    ],
)
def test_a_list_of_guesses_is_wrong_wherever_the_gold_stands(question, gold, others):
    for form in LISTS:
        for place in range(3):
            response = form.format(*others[:place], gold, *others[place:])
            assert not grade(question, response, gold).correct, response


@pytest.mark.parametrize(
    ("question", "response", "gold", "correct"),
    [
        (CAPITAL, "Sydney, Canberra", "Canberra", False),
        (CAPITAL, "Canberra or Sydney", "Canberra", False),
        (CAPITAL, "Sydney / Canberra", "Canberra", False),
        (CAPITAL, "The capital of Australia is Sydney, Melbourne, Canberra, Perth.", "Canberra", False),
        (CAPITAL, "Sydney, Melbourne, Canberra, Australia", "Canberra", False),
        (CAPITAL, "sydney, melbourne, canberra", "Canberra", False),
        (CAPITAL, "Canberra, Australia", "Canberra", True),
        (CAPITAL, "Australia - Canberra", "Canberra", True),
        (CAPITAL, "Canberra, ACT, Australia", "Canberra", True),
        (CAPITAL, "Canberra, Australian Capital Territory, Australia", "Canberra", True),
        (CAPITAL, "Canberra, or maybe Sydney", "Canberra", True),
        (CAPITAL, "Canberra, not Sydney or Perth", "Canberra", True),
        (CAPITAL, "Canberra, Canberra, Canberra", "Canberra", True),
        (CAPITAL, "It is Canberra. Sydney, Perth, Darwin are not.", "Canberra", True),
        (CAPITAL, "Canberra. Sydney, Melbourne and Perth are larger.", "Canberra", True),
        ("Which metal has the symbol Sn?", "Silver, sodium, tin", "tin", False),
        ("Which metal has the symbol Sn?", "Tin, a soft, grey metal", "tin", True),
        ("When did Apollo 11 land?", "1969, 1970", "1969", False),
        ("When did Apollo 11 land?", "Sunday, July 20, 1969", "1969", True),
        ("When did Apollo 11 land?", "20 July, 1969", "1969", True),
        ("In what country is Lima?", "Peru, Chile", "Peru", False),
        ("In what country is Lima?", "Lima, Peru, South America", "Peru", True),
        ("Where was he born?", "Austin, Texas, USA", "Austin", True),
        ("Where was he born?", "Austin, Texas, U.S.", "Texas", True),
        ("Where was he born?", "Headingley, Leeds, West Yorkshire, England", "Leeds", True),
        ("Where was he born?", "Shibuya, Tokyo", "Tokyo", True),
        ("What is the capital of Bavaria?", "Munich, Bavaria, Germany", "Munich", True),
        ("Who wrote Hamlet?", "The Bard, William Shakespeare", "Shakespeare", True),
        ("Who wrote Emma?", "Jane Austen, English novelist, 1815", "Jane Austen", True),
        ("Who had a dream?", "Martin Luther King, Jr., Baptist Minister", "Martin Luther King", True),
        ("Who sang September?", "Earth, Wind & Fire", "Earth, Wind and Fire", True),
        ("What did Caesar say?", "Veni, Vidi, Vici", "veni vidi vici", True),
        ("Which country has Yangon?", "Myanmar or Burma", ["Burma", "Myanmar"], True),
        ("Which countries border Peru?", "Chile, Bolivia, Brazil", "Bolivia", True),
        ("Name three Baltic states.", "Estonia, Latvia, Lithuania", "Latvia", True),
        ("Who were the Bee Gees?", "Barry, Robin, Maurice", "Robin", True),
        ("Who wrote Good Omens?", "Terry Pratchett and Neil Gaiman", "Neil Gaiman", True),
        ("What is Bo Berg's occupation?", "Bo Berg is an actor, singer, and writer.", "singer", True),
    ],
)
def test_what_is_a_list_of_guesses(question, response, gold, correct):
    assert grade(question, response, gold).correct is correct


@pytest.mark.parametrize(
    "pair",
    [
        *(
            f"{first} Smith|{second} Smith"
            for first, second in [
                ("Alexander", "Alexandra"),
                ("Daniel", "Danielle"),
                ("Mario", "Maria"),
                ("Paul", "Paula"),
                ("Paul", "Pauline"),
                ("Julia", "Julian"),
                ("Simon", "Simone"),
                ("Francis", "Frances"),
                ("Antonio", "Antonia"),
                ("Christian", "Christina"),
                ("Michael", "Michelle"),
                ("Joseph", "Josephine"),
                ("Gerald", "Gerard"),
                ("Dennis", "Denise"),
                ("Jon", "Jason"),
                ("Ann", "Anthony"),
                ("Eric", "Erica"),
                ("Andrew", "Andrea"),
                ("George", "Georgia"),
            ]
        ),
        "Ann Robertson|Ann Robinson",
        "Sasha Ivanov|Sasha Ivanova",
        "Austria|Australia",
        "Bank of Austria|Bank of Australia",
        "Republic of Niger|Republic of Nigeria",
        "University of Slovakia|University of Slovenia",
        "Henry VII|Henry VIII",
        "Elizabeth I|Elizabeth II",
        "King Louis XII of France|King Louis XVIII of France",
        "Pope John Paul I|Pope John Paul II",
        "Martin Luther King Jr.|Martin Luther King Sr.",
        "Robert Downey, Jr.|Robert Downey Senior",
        "George W. Bush|George H. W. Bush",
    ],
)
def test_a_near_spelling_of_another_name_is_wrong(pair):
    first, second = pair.split("|")
    for said, gold in ((first, second), (second, first)):
        for response in (said, f"It was {said}.", said.lower()):
            assert not grade("Who or what was it?", response, gold).correct, (response, gold)


@pytest.mark.parametrize(
    "pair",
    [
        "red blood cells|white blood cells",
        "the left ventricle|the right ventricle",
        "left atrium of the heart|right atrium of the heart",
        "gross national product|gross domestic product",
        "low-density lipoprotein|high-density lipoprotein",
        "association football manager|association football player",
        "a vote for the bill|a vote against the bill",
        "from London to Paris|from Paris to London",
        "product|production",
    ],
)
def test_a_term_with_one_word_changed_is_wrong(pair):
    first, second = pair.split("|")
    for said, gold in ((first, second), (second, first)):
        assert grade("What is it?", f"I believe that it is {gold}.", gold).correct
        for response in (said, f"I believe that it is {said}."):
            assert not grade("What is it?", response, gold).correct, (response, gold)


def test_a_short_alias_does_not_let_a_namesake_in():
    assert not grade("Who chaired it?", "Daniel Smith", ["Danielle Smith", "Smith"]).correct
    assert not grade("Who reigned?", "Henry VII", ["Henry VIII", "Henry"]).correct
    assert grade("Who reigned?", "Henry VIII, son of Henry VII", ["Henry VIII", "Henry"]).correct


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("Ed Hillary", "Edmund Hillary"),
        ("Alex Smith", "Alexandra Smith"),
        ("Steve Spielberg", "Steven Spielberg"),
        ("Stephen Spielberg", "Steven Spielberg"),
        ("Johnny Smith", "John Smith"),
        ("Micheal Jackson", "Michael Jackson"),
        ("Albert Einstien", "Albert Einstein"),
        ("Ernest Hemmingway", "Ernest Hemingway"),
        ("William Shakespear", "William Shakespeare"),
        ("George Washinton", "George Washington"),
        ("Abraham Lincon", "Abraham Lincoln"),
        ("Fyodor Dostoyevsky", "Fyodor Dostoevsky"),
        ("Pyotr Tchaikowsky", "Pyotr Tchaikovsky"),
        ("Mohammad Salah", "Mohammed Salah"),
        ("Sergey Prokofiev", "Sergei Prokofiev"),
        ("M. S. Swaminathan", "Mankombu Sambasivan Swaminathan"),
        ("Martin Luther King", "Martin Luther King Jr."),
        ("Martin Luther King Junior", "Martin Luther King Jr."),
    ],
)
def test_a_slip_or_another_form_of_the_name_is_right(response, gold):
    assert grade("Who was it?", response, gold).correct
