-- Written by stackllm 0.2.0: one finished row, and two in a batch that is still running. Never regenerate it.
PRAGMA application_id = 1936485474;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batch_requests (
        id TEXT PRIMARY KEY, row TEXT NOT NULL, request TEXT NOT NULL, turn TEXT NOT NULL,
        messages TEXT NOT NULL, reserved_at REAL, batch TEXT, result TEXT
    );
INSERT INTO "batch_requests" VALUES('35ce9186cec93b4458fc98dd','"b"','794da6a6ed5ec14af320134680cf23c81b4c197d79c44a33c65f5367093d0f2a','openai test-model 1','8ebc47733d77735a13867492fe05c9292821f033b19e997d3ac144d3bc8ec370',NULL,'stackllm-0ba58e72003897283f444035',NULL);
INSERT INTO "batch_requests" VALUES('c0f447b09678178caff71f7b','"c"','29025e997ae66e2297c938b93b8f6532fe54b1d6b9fca7335a2c37c7842a4248','openai test-model 1','65e677faea114304cb2a68176a3af4a88971a3161162e4beffab9c36bd21e81f',NULL,'stackllm-0ba58e72003897283f444035',NULL);
CREATE TABLE batches (
        tag TEXT PRIMARY KEY, id TEXT, vendor TEXT NOT NULL, account TEXT NOT NULL,
        requests TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('stackllm-0ba58e72003897283f444035','batch_000002','openai','e9e0ac1802044cf5f2d542b925bef494','["35ce9186cec93b4458fc98dd","c0f447b09678178caff71f7b"]');
CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT NOT NULL, response TEXT NOT NULL);
INSERT INTO "replies" VALUES('"a"','13d6b78716358c10728796c69d041324d4ec021367a97d7004549205a61a46f8','{"message":{"role":"assistant","content":"one","origin":"openai"},"usage":{"prompt_tokens":10,"completion_tokens":10,"total_tokens":20,"cached_tokens":0,"cache_creation_tokens":0},"tokens":{"input":10,"output":10,"cache_read":0,"cache_write":0,"reasoning":0},"raw":{"id":"chatcmpl-000001","object":"chat.completion","created":1767225600,"model":"test-model","choices":[{"index":0,"message":{"role":"assistant","content":"one","refusal":null},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":10,"total_tokens":20,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}},"provider":"openai","model":"test-model","id":"chatcmpl-000001","request_id":"req_000001","headers":{"content-type":"application/json","x-request-id":"req_000001"}}');
CREATE INDEX batch_requests_by_row ON batch_requests (row);
COMMIT;
