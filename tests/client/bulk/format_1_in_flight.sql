-- Written by stackllm 0.2.0: one finished row, and two in a batch that is still running.
PRAGMA application_id = 1936485474;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batch_requests (
        id TEXT PRIMARY KEY, row TEXT NOT NULL, request TEXT NOT NULL, turn TEXT NOT NULL,
        messages TEXT NOT NULL, reserved_at REAL, batch TEXT, result TEXT
    );
INSERT INTO "batch_requests" VALUES('267648a594cc93e2d7785921','"b"','194e6fb939b5a494d186a83d582f581e6b1a8feb1b73aff652c1e162a97ead8a','anthropic test-model 1','8ebc47733d77735a13867492fe05c9292821f033b19e997d3ac144d3bc8ec370',1.79856793309073352809e+09,'stackllm-06d08bb7075afea17613dac9',NULL);
INSERT INTO "batch_requests" VALUES('1fdee9e0cff5e0d234416f11','"c"','8c42627a36a56a34acd8b293ba7f542efd39aa162a21810f0c56151f9846bcee','anthropic test-model 1','65e677faea114304cb2a68176a3af4a88971a3161162e4beffab9c36bd21e81f',1.79856793309165740018e+09,'stackllm-06d08bb7075afea17613dac9',NULL);
CREATE TABLE batches (
        tag TEXT PRIMARY KEY, id TEXT, vendor TEXT NOT NULL, account TEXT NOT NULL,
        requests TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('stackllm-06d08bb7075afea17613dac9','msgbatch_000001','anthropic','90157e0302d0cba23a00cc1f030411f9','["267648a594cc93e2d7785921","1fdee9e0cff5e0d234416f11"]');
CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT NOT NULL, response TEXT NOT NULL);
INSERT INTO "replies" VALUES('"a"','c372343435d40756c3f6af1bc13623cf480ff544f6c33769a7b96b6bebd37595','{"message":{"role":"assistant","content":"one","origin":"anthropic"},"usage":{"prompt_tokens":10,"completion_tokens":10,"total_tokens":20},"tokens":{"input":10,"output":10,"cache_read":0,"cache_write":0,"reasoning":0},"raw":{"id":"msg_000001","type":"message","role":"assistant","model":"test-model","content":[{"type":"text","text":"one"}],"stop_reason":"end_turn","stop_sequence":null,"usage":{"input_tokens":10,"cache_creation_input_tokens":0,"cache_read_input_tokens":0,"output_tokens":10}},"provider":"anthropic","model":"test-model","id":"msg_000001","request_id":"req_000001","headers":{"content-type":"application/json","request-id":"req_000001"}}');
CREATE INDEX batch_requests_by_row ON batch_requests (row);
COMMIT;
