"""Rows in TRL's forms, for the tiny models."""


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


SYSTEM = {"role": "system", "content": "Answer as the quick brown fox would, in the warm sun, and never sleep."}
QUESTIONS = [
    ("Who jumps?", "The quick brown fox"),
    ("Who sleeps, and where?", "The lazy dog sleeps in the warm sun, all day"),
    ("Größe?", 'Naïve; "日本語"\n42'),
    ("When?", "Then"),
    ("Over what?", "The dog, and then the sun"),
]
PLAIN = [{"prompt": question, "completion": f" {answer}"} for question, answer in QUESTIONS]
PLAIN.append({"prompt": "The quick bro", "completion": "wn fox</s>"})  # a token spans the two
CHATS = [{"messages": [SYSTEM, user(question), assistant(answer)]} for question, answer in QUESTIONS]
CHATS.append({"messages": [user("Hi"), assistant("Hello"), user("Who jumps?"), assistant("The fox</s>")]})
PAIRS = [
    {"prompt": question, "chosen": f" {answer}", "rejected": f" {other}"}
    for (question, answer), (_, other) in zip(QUESTIONS, QUESTIONS[1:] + QUESTIONS[:1], strict=True)
]
