-- The Redis store's reserve() and write(), which is a reserve() with no limits.
--
-- A meter has three keys, in this order in KEYS:
--   a sorted set of entry ids, scored by expiry;
--   a hash of id -> "kind amount", plus the sums "=open" and "=settled";
--   a hash of the waiting entries, id -> "amount since expires".
-- A spent entry also has a key, which marks it as counted.
-- Amounts and times stay strings wherever they are stored: Lua would print only 14 digits.

local call = cjson.decode(ARGV[1])
local now = tonumber(call.now or 0)
local GRACE = 60 -- seconds that a key outlives its entries, for clocks that differ

local function remove(key, id)
  local entry = redis.call("HGET", KEYS[key + 1], id)
  if not entry then return 0 end
  local kind, amount = string.match(entry, "(%a+) (%d+)")
  redis.call("ZREM", KEYS[key], id)
  redis.call("HDEL", KEYS[key + 1], id)
  redis.call("HINCRBY", KEYS[key + 1], "=" .. kind, "-" .. amount)
  return tonumber(amount)
end

local function outlive(name, expires)
  if expires == math.huge then return redis.call("PERSIST", name) end
  redis.call("EXPIRE", name, math.max(1, math.ceil(expires - now + GRACE)))
end

local function prune(key)
  -- Redis may have evicted one key of the pair, and then the other is wrong.
  if redis.call("EXISTS", KEYS[key], KEYS[key + 1]) == 1 then
    redis.call("DEL", KEYS[key], KEYS[key + 1])
  end
  for _, id in ipairs(redis.call("ZRANGEBYSCORE", KEYS[key], "-inf", call.now)) do
    remove(key, id)
  end
end

local function tidy(key)
  local last = redis.call("ZRANGE", KEYS[key], -1, -1, "WITHSCORES")[2]
  if not last then return redis.call("DEL", KEYS[key + 1]) end
  outlive(KEYS[key], tonumber(last))
  outlive(KEYS[key + 1], tonumber(last))
end

local function sum(key, kind)
  return tonumber(redis.call("HGET", KEYS[key + 1], "=" .. kind) or 0)
end

local function waiting_ahead(key)
  local total, waiting = 0, redis.call("HGETALL", KEYS[key + 2])
  for i = 1, #waiting, 2 do
    local amount, since, expires = string.match(waiting[i + 1], "(%S+) (%S+) (%S+)")
    if tonumber(expires) <= now then
      redis.call("HDEL", KEYS[key + 2], waiting[i])
    elseif call.ticket and tonumber(since) < tonumber(call.ticket.since) then
      total = total + tonumber(amount)
    end
  end
  return total
end

local function room_at(key, excess)
  local at, start = call.now, 0
  while excess > 0 do
    local page = redis.call("ZRANGE", KEYS[key], start, start + 31, "WITHSCORES")
    if #page == 0 then break end
    for i = 1, #page, 2 do
      local amount = string.match(redis.call("HGET", KEYS[key + 1], page[i]), "settled (%d+)")
      if amount and excess > 0 then
        at, excess = page[i + 1], excess - tonumber(amount)
      end
    end
    start = start + 32
  end
  return at
end

local function is_new(entry)
  return redis.call("HEXISTS", KEYS[entry.key + 1], entry.id) == 0
end

local function write(entry)
  local key, id, kind, amount = entry.key, entry.id, entry.kind, entry.amount
  redis.call("HDEL", KEYS[key + 2], id)
  remove(key, id)
  if amount == "0" then return end
  if kind == "spent" then
    if not redis.call("SET", KEYS[entry.counted], "", "NX", "EX", call.repeat_seconds) then
      return
    end
    id, kind = "spent", "settled"
    amount = string.format("%.0f", remove(key, id) + tonumber(amount))
  end
  redis.call("ZADD", KEYS[key], entry.expires, id)
  redis.call("HSET", KEYS[key + 1], id, kind .. " " .. amount)
  redis.call("HINCRBY", KEYS[key + 1], "=" .. kind, amount)
end

local function wait(entry)
  local name, ticket = KEYS[entry.key + 2], call.ticket
  redis.call("HSET", name, entry.id, entry.amount .. " " .. ticket.since .. " " .. ticket.expires)
  outlive(name, tonumber(ticket.expires))
end

-- reset_meter(): empty the first meter, but for the ids that are on the second.
if call.reset then
  prune(3)
  for _, id in ipairs(redis.call("ZRANGE", KEYS[1], 0, -1)) do
    if not redis.call("ZSCORE", KEYS[3], id) then remove(1, id) end
  end
  tidy(1)
  return {}
end

-- expire_by(), after a clock was set back: bring one meter's settled entries forward.
if call.expire_by then
  for _, id in ipairs(redis.call("ZRANGEBYSCORE", KEYS[1], "(" .. call.expire_by, "+inf")) do
    if string.match(redis.call("HGET", KEYS[2], id) or "", "^settled") then
      redis.call("ZADD", KEYS[1], call.expire_by, id)
    end
  end
  return {}
end

for _, key in ipairs(call.meters) do prune(key) end

local shortfalls = {}
for index, limit in ipairs(call.limits) do
  local key, room = limit.key, tonumber(limit.amount)
  for _, entry in ipairs(call.entries) do
    if entry.key == key and is_new(entry) then room = room - tonumber(entry.amount) end
  end
  local settled = sum(key, "settled")
  local used = settled + sum(key, "open")
  if used + waiting_ahead(key) > room then
    table.insert(shortfalls, { index - 1, used, room_at(key, settled - room) })
  end
end

for _, entry in ipairs(call.entries) do
  if #shortfalls == 0 then
    write(entry)
  elseif call.ticket and is_new(entry) then
    wait(entry)
  end
end

for _, key in ipairs(call.meters) do tidy(key) end
return shortfalls
