"""/v1/rerank, as Cohere, Jina, vLLM and llama.cpp have it, and in the form of text-embeddings-inference."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator

from longstride.errors import RequestError
from longstride.protocols.embeddings import check_size, usage
from longstride.protocols.fields import Body, Items, Json
from longstride.protocols.reply import new_id
from longstride.session.embedding_query import Rankings, RerankQuery

# A document may be an object that holds its text.
_Document = Annotated[str, BeforeValidator(lambda v: v.get("text", v) if isinstance(v, dict) else v)]


class RerankBody(Body):
    model: str | None = None
    query: str
    documents: Items[_Document] | None = None
    texts: Items[str] | None = None
    top_n: int | None = None
    instruction: str | None = None
    truncate: bool = False
    return_documents: bool = False
    return_text: bool = False

    def field_names(self) -> Mapping[str, str]:
        return {**super().field_names(), "documents": self._field}

    def as_query(self) -> RerankQuery:
        if (self.documents is None) == (self.texts is None):
            raise RequestError("Give either documents or texts.", "documents")
        check_size(len(self._documents), self._field)
        return RerankQuery(self.query, self._documents, self.top_n, self.instruction, self.truncate)

    def reply(self, model: str, result: Rankings) -> Json | list[Json]:
        if self.texts is not None:
            return self._bare_reply(result)
        results = [
            {"index": each.index, "relevance_score": each.score}
            | ({"document": {"text": self._documents[each.index]}} if self.return_documents else {})
            for each in result.rankings
        ]
        reply = {"id": new_id("rerank-"), "object": "list", "model": model, "results": results}
        return (
            reply
            | {"usage": usage(result.tokens)}
            | ({"truncated": result.truncated} if self.truncate else {})
        )

    def _bare_reply(self, result: Rankings) -> list[Json]:
        """Words the reply to a request that gave `texts`."""
        return [
            {"index": each.index, "score": each.score}
            | ({"text": self._documents[each.index]} if self.return_text else {})
            for each in result.rankings
        ]

    @property
    def _field(self) -> str:
        return "documents" if self.texts is None else "texts"

    @property
    def _documents(self) -> list[str]:
        return self.documents or self.texts or []
