"""Answers a question from a folder of Markdown files, with LangChain. One server embeds and chats.

    pip install langchain-ollama langchain-text-splitters numpy
    longstride serve sentence-transformers/all-MiniLM-L6-v2 HuggingFaceTB/SmolLM2-1.7B-Instruct
    python examples/retrieval.py docs "Which command deletes a downloaded model?"

It is the program that one would write for Ollama, with another address.
"""

import argparse
from pathlib import Path

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter

# In characters. all-MiniLM-L6-v2 reads 256 tokens, and the server refuses a longer chunk rather than cut it.
CHUNK_SIZE = 400
PROMPT = ChatPromptTemplate.from_messages(
    [
        ("system", "Answer in one or two sentences, from the passages alone."),
        ("user", "Passages:\n\n{passages}\n\nQuestion: {question}"),
    ]
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    args = parser.parse_args()

    if not (files := sorted(args.folder.rglob("*.md"))):
        parser.error(f"{args.folder} has no Markdown files")
    chunks = RecursiveCharacterTextSplitter(chunk_size=CHUNK_SIZE, chunk_overlap=50).create_documents(
        [file.read_text(encoding="utf-8") for file in files], [{"source": str(file)} for file in files]
    )
    store = InMemoryVectorStore(OllamaEmbeddings(model=args.embedder, base_url=args.url))
    for start in range(0, len(chunks), 1000):  # a request holds up to 2,048 texts
        store.add_documents(chunks[start : start + 1000])

    found = store.similarity_search(args.question, k=3)
    chain = PROMPT | ChatOllama(model=args.model, base_url=args.url, temperature=0, num_predict=200)
    passages = "\n\n".join(chunk.page_content for chunk in found)
    for piece in chain.stream({"passages": passages, "question": args.question}):
        print(piece.content, end="", flush=True)
    print("\n\nSources:", ", ".join(dict.fromkeys(chunk.metadata["source"] for chunk in found)))


if __name__ == "__main__":
    main()
