-- Written by stackllm 0.2.0: one finished row, and two in a batch that is still running. Never regenerate it.
PRAGMA application_id = 1936485474;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batch_requests (
        id TEXT PRIMARY KEY, row TEXT NOT NULL, request TEXT NOT NULL, turn TEXT NOT NULL,
        messages TEXT NOT NULL, reserved_at REAL, batch TEXT, result TEXT
    );
INSERT INTO "batch_requests" VALUES('a90e7dc8fdac307a7e2ec868','"b"','794da6a6ed5ec14af320134680cf23c81b4c197d79c44a33c65f5367093d0f2a','anthropic test-model 1','8ebc47733d77735a13867492fe05c9292821f033b19e997d3ac144d3bc8ec370',NULL,'stackllm-97c62f9d0b4a31b379355f68',NULL);
INSERT INTO "batch_requests" VALUES('b687f257868df60877857c22','"c"','29025e997ae66e2297c938b93b8f6532fe54b1d6b9fca7335a2c37c7842a4248','anthropic test-model 1','65e677faea114304cb2a68176a3af4a88971a3161162e4beffab9c36bd21e81f',NULL,'stackllm-97c62f9d0b4a31b379355f68',NULL);
CREATE TABLE batches (
        tag TEXT PRIMARY KEY, id TEXT, vendor TEXT NOT NULL, account TEXT NOT NULL,
        requests TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('stackllm-97c62f9d0b4a31b379355f68','msgbatch_000001','anthropic','90157e0302d0cba23a00cc1f030411f9','["a90e7dc8fdac307a7e2ec868","b687f257868df60877857c22"]');
CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT NOT NULL, response TEXT NOT NULL);
INSERT INTO "replies" VALUES('"a"','13d6b78716358c10728796c69d041324d4ec021367a97d7004549205a61a46f8','{"message":{"role":"assistant","content":"one","origin":"anthropic"},"usage":{"prompt_tokens":10,"completion_tokens":10,"total_tokens":20},"tokens":{"input":10,"output":10,"cache_read":0,"cache_write":0,"reasoning":0},"raw":{"id":"msg_000001","type":"message","role":"assistant","model":"test-model","content":[{"type":"text","text":"one"}],"stop_reason":"end_turn","stop_sequence":null,"usage":{"input_tokens":10,"cache_creation_input_tokens":0,"cache_read_input_tokens":0,"output_tokens":10}},"provider":"anthropic","model":"test-model","id":"msg_000001","request_id":"req_000001","headers":{"content-type":"application/json","request-id":"req_000001"}}');
CREATE INDEX batch_requests_by_row ON batch_requests (row);
COMMIT;
