"""Permission-aware retrieval: one hybrid question, asked as two users and as of yesterday, with sources.

Needs `pip install psycopg`, and libpq's variables for root on a new node, such as
PGHOST=127.0.0.1 PGPORT=8816 PGUSER=root PGDATABASE=default PGPASSWORD=…
"""

from datetime import UTC, datetime, timedelta

import psycopg

NOW = datetime.now(UTC)
LAST_MONTH, YESTERDAY = NOW - timedelta(days=30), NOW - timedelta(days=1)
# An id, a team, a text, its source, and since when it holds. The last one replaces the first.
DOCUMENTS = [
    (1, "all", "Staff may work from home on two days a week.", "handbook-v1.pdf", LAST_MONTH),
    (2, "all", "The canteen serves lunch from noon.", "handbook-v1.pdf", LAST_MONTH),
    (3, "board", "We plan to close the office, so that everyone will work remotely.", "minutes.docx", LAST_MONTH),
    (1, "all", "Staff may work from home on four days a week.", "handbook-v2.pdf", NOW - timedelta(hours=1)),
]
SET_UP = """
    DEFINE MODEL mini FROM 'hf://sentence-transformers/all-MiniLM-L6-v2';
    DEFINE TABLE docs (id int PRIMARY KEY, team string, body string);
    DEFINE FIELD embedding ON docs EMBED body USING mini;
    DEFINE INDEX words ON docs FIELDS body SEARCH;
    DEFINE INDEX meanings ON docs FIELDS embedding VECTOR cosine;
    DEFINE USER clerk ATTRIBUTES (teams = ['all']);
    DEFINE USER chair ATTRIBUTES (teams = ['all', 'board']);
    GRANT SELECT, HISTORY ON docs TO public;
    DEFINE POLICY by_team ON docs USING (team = ANY (user_attrs('teams')))"""
ASK = """
    SELECT body, _source FROM docs FOR VALID_TIME AS OF %(time)s
    ORDER BY search::hybrid(body, %(question)s, embedding, vector::embed('mini', %(question)s)) DESC LIMIT 2"""


def main() -> None:
    with psycopg.connect(autocommit=True) as db:
        db.execute(SET_UP)
        for document in DOCUMENTS:
            db.execute("UPSERT INTO docs (id, team, body, _source, _valid_from) VALUES (%s, %s, %s, %s, %s)", document)
        db.execute("WAIT FOR INDEXER")
        for user, day, time in [("clerk", "today", NOW), ("chair", "today", NOW), ("clerk", "yesterday", YESTERDAY)]:
            db.execute("SELECT set_config('act_as', %s, false)", [user])
            print(f"{user}, {day}:")
            for body, source in db.execute(ASK, {"time": time, "question": "Can I work remotely from home?"}):
                print(f"  {body} [{source}]")


if __name__ == "__main__":
    main()
