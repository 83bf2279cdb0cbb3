-- Written by stackllm 0.2.0: one finished row, and two in a batch that is still running. Never regenerate it.
PRAGMA application_id = 1936485474;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batch_requests (
        id TEXT PRIMARY KEY, row TEXT NOT NULL, request TEXT NOT NULL, turn TEXT NOT NULL,
        messages TEXT NOT NULL, reserved_at REAL, batch TEXT, result TEXT
    );
INSERT INTO "batch_requests" VALUES('a1e4003c8b52bb7757e9df5d','"b"','794da6a6ed5ec14af320134680cf23c81b4c197d79c44a33c65f5367093d0f2a','gemini test-model 1','8ebc47733d77735a13867492fe05c9292821f033b19e997d3ac144d3bc8ec370',NULL,'stackllm-c2bfbf0a655e0672a80d1a6a',NULL);
INSERT INTO "batch_requests" VALUES('9d499b2823bfc0c99d805032','"c"','29025e997ae66e2297c938b93b8f6532fe54b1d6b9fca7335a2c37c7842a4248','gemini test-model 1','65e677faea114304cb2a68176a3af4a88971a3161162e4beffab9c36bd21e81f',NULL,'stackllm-c2bfbf0a655e0672a80d1a6a',NULL);
CREATE TABLE batches (
        tag TEXT PRIMARY KEY, id TEXT, vendor TEXT NOT NULL, account TEXT NOT NULL,
        requests TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('stackllm-c2bfbf0a655e0672a80d1a6a','batches/000001','gemini','7f7615c333b332c46db3f218fcf7efbd','["a1e4003c8b52bb7757e9df5d","9d499b2823bfc0c99d805032"]');
CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT NOT NULL, response TEXT NOT NULL);
INSERT INTO "replies" VALUES('"a"','13d6b78716358c10728796c69d041324d4ec021367a97d7004549205a61a46f8','{"message":{"role":"assistant","content":"one","origin":"gemini"},"usage":{"prompt_tokens":10,"completion_tokens":10,"total_tokens":20},"tokens":{"input":10,"output":10,"cache_read":0,"cache_write":0,"reasoning":0},"raw":{"candidates":[{"content":{"role":"model","parts":[{"text":"one"}]},"index":0,"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":10,"totalTokenCount":20,"candidatesTokenCount":10},"modelVersion":"test-model","responseId":"response_000001"},"provider":"gemini","model":"test-model","id":"response_000001","headers":{"content-type":"application/json"}}');
CREATE INDEX batch_requests_by_row ON batch_requests (row);
COMMIT;
