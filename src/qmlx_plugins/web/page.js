// Whatever the server reports goes into the page as textContent, never as markup.

const POLL_MS = 2000;
const TIMEOUT_MS = 10000;
const SHOWN_REFUSALS = 5;
const SHOWN_WAITS = 5;
const MAX_ESTIMATED_FRACTION = 0.9; // of the remaining tokens, so that an estimate never fills a bar
const $ = (selector, root = document) => root.querySelector(selector);
const formatCount = (number) => Math.round(number).toLocaleString("en-US");
const formatPercent = (part, total) => `${total ? Math.min(100, (100 * part) / total) : 0}%`;
const formatTime = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
const getClientName = (turn) => turn.client || "An unnamed client";

const writtenTexts = new WeakMap(); // by element, before escaping
const lastChunks = new WeakMap(); // by row: its progress, and the time when that last changed
let key = "";

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function formatDuration(seconds, decimals = 2) {
  if (seconds === null) return "–";
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? decimals : 0)} s`;
  return seconds < 7200 ? `${formatCount(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// A bidirectional control character would reorder the text around it.
function escapeBidiControls(text) {
  return text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (item) => `\\u${item.charCodeAt(0).toString(16)}`);
}

// Text is replaced only when it changes, since that drops a selection in it.
// In an element of class "prose", a span between backticks becomes a <kbd> element.
function writeText(element, text) {
  if (writtenTexts.get(element) === text) return;
  writtenTexts.set(element, text);
  const escaped = escapeBidiControls(text);
  const parts = element.matches(".prose") ? escaped.split(/`([^`]+)`/) : [escaped];
  const createKbd = (textContent) => Object.assign(document.createElement("kbd"), { textContent });
  element.replaceChildren(...parts.map((part, index) => (index % 2 ? createKbd(part) : part)).filter(Boolean));
}

function fillTexts(root, texts) {
  for (const [selector, text] of Object.entries(texts)) writeText($(selector, root), text);
}

function isSelected(element) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(element, true);
}

// Give `list` a child for each item, keeping those that it has. Skipped while it has a selection.
function syncList(list, template, items, getKey, draw) {
  if (isSelected(list)) {
    $("#paused").hidden = false;
    return;
  }
  const keyCounts = new Map(); // items may share a key
  const shown = [...list.querySelectorAll(":scope > [data-key]")];
  const old = new Map(shown.map((child) => [child.dataset.key, child]));
  const children = items.map((item) => {
    const itemKey = JSON.stringify(getKey(item));
    keyCounts.set(itemKey, (keyCounts.get(itemKey) ?? 0) + 1);
    const key = `${itemKey}#${keyCounts.get(itemKey)}`;
    const child = old.get(key) ?? $(template).content.firstElementChild.cloneNode(true);
    old.delete(key);
    child.dataset.key = key;
    draw(child, item);
    return child;
  });
  old.forEach((child) => child.remove());
  children.reduceRight((next, child) => {
    const isInPlace = child.parentNode && child.nextElementSibling === next;
    return isInPlace ? child : list.insertBefore(child, next);
  }, null);
}

// Scroll by as much as `change` moves what is being read: the selection, or the first row in view.
function preserveScrollPosition(change) {
  const rows = [...document.querySelectorAll("#causes li, #refusals li, tbody")];
  const top = (row) => row.getBoundingClientRect().top;
  const isScrolled = $(".tiles").getBoundingClientRect().bottom < 0;
  const anchor = rows.find(isSelected) ?? rows.find((row) => isScrolled && top(row) >= 0);
  const before = anchor && top(anchor);
  change();
  if (anchor?.isConnected) scrollBy(0, top(anchor) - before);
}

function drawBar(root, cached, prefilled, total) {
  $(".bar .cached", root).style.width = formatPercent(cached, total);
  $(".bar .prefilled", root).style.width = formatPercent(prefilled, total);
}

function drawTile(id, strong, p, use) {
  fillTexts($(id), { strong, p });
  if (use) $(".used", $(id)).style.width = formatPercent(use.bytes, use.limit);
}

function showTiles({ totals, ahead, memory, disk, scheduler, bypasses }) {
  const { cached_tokens: cached, cached_share: share, prefill_tokens_per_second: speed } = totals;
  const tokens = `${formatCount(cached)} of ${formatCount(cached + totals.prefilled_tokens)} tokens`;
  const speedText = speed === null ? "no prefill timed yet" : `at ${formatCount(speed)} tokens/s`;
  const written = `of ${formatBytes(disk.limit)}; ${formatBytes(disk.written_today)} written today`;
  const bypassed = bypasses.map((item) => `; ${formatCount(item.count)} bypassed: ${item.reason}`);
  drawTile("#cached", share === null ? "–" : `${(100 * share).toFixed(1)}%`, tokens + bypassed.join(""));
  drawTile("#saved", formatDuration(totals.estimated_seconds_saved), speedText);
  const refusals = Object.entries(scheduler.refused_predictions).map(([reason, total]) => `; ${formatCount(total)} refused: ${reason}`);
  drawTile("#ahead", `${ahead.right} of ${ahead.guesses}`, `${formatCount(ahead.tokens)} tokens while idle${refusals.join("")}`);
  drawTile("#memory", formatBytes(memory.bytes), `of ${formatBytes(memory.limit)}`, memory);
  drawTile("#disk", disk.enabled ? formatBytes(disk.bytes) : "Off", disk.enabled ? written : "", disk);
}

// The server reports progress once per chunk, which can take many seconds.
function getSecondsSinceChunk(row, { read_tokens: readCount, seconds_left: secondsLeft }) {
  if (!secondsLeft || lastChunks.get(row)?.readCount !== readCount) {
    lastChunks.set(row, { readCount: secondsLeft ? readCount : null, time: performance.now() });
  }
  return (performance.now() - lastChunks.get(row).time) / 1000;
}

function drawWork(row, work) {
  const { cached_tokens: cached, read_tokens: read, prompt_tokens: total, seconds_left: left } = work;
  const elapsed = getSecondsSinceChunk(row, work);
  const estimatedCount = left ? (total - read) * Math.min(MAX_ESTIMATED_FRACTION, elapsed / left) : 0;
  const eta = left ? `, about ${formatDuration(Math.max(1, left - elapsed), 0)} left` : "";
  $(".estimated", row).style.width = formatPercent(estimatedCount, total);
  fillTexts(row, { b: `${work.title}:`, ".doing": work.doing + eta, ".cause": work.cause && `Cold: ${work.cause}` });
  drawBar(row, cached, read - cached, total);
  Object.assign($(".bar", row), { ariaLabel: work.title, ariaValueNow: read, ariaValueMax: total });
}

function showNow({ active, idle, totals }) {
  const work = idle ? [...active, idle] : active;
  const first = totals.turns ? "" : ` Point your client at ${location.origin}/v1`;
  syncList($("#now ul"), "#work", work, ({ title }) => title, drawWork);
  writeText($("#now .note"), work.length ? "" : `Nothing is running.${first}`);
}

function drawSetting(root, p, setting) {
  root.hidden = !setting;
  fillTexts(root, { p, code: setting || "" });
}

function drawCause(row, cause, { config, watching, append_only: appendOnly }) {
  const configLocation = `under [stability] in ${config.short_path}`;
  const creating = config.exists ? "" : ", which creates that file";
  const replacing = cause.replaced_key ? `, replacing any other \`${cause.replaced_key}\` line` : "";
  const advice = `Put this ${configLocation}${replacing}.\nOr run \`qmlx-plugins why --fix\`${creating}. No restart is needed.`;
  const saving = appendOnly.in_force ? 0 : cause.append_only_tokens;
  const saved = saving ? `Append-only would have saved about ${formatCount(saving)} tokens. ` : "";
  const isAppendOnly = cause.setting === appendOnly.setting;
  const turns = cause.count > 1 ? `${formatCount(cause.count)} turns, last in turn` : "turn";
  fillTexts(row, {
    b: `${getClientName(cause)} lost ${formatDuration(cause.lost_seconds, 1)} and ${formatCount(cause.lost_tokens)} tokens in ${turns} ${cause.uid}.`,
    ".summary": cause.code ? `${cause.summary} (${cause.code})` : cause.summary,
    ".subject": cause.subject ? `In: ${cause.subject}` : "",
    del: cause.old_text,
    ins: cause.new_text,
    ".fix": cause.user_fix && (cause.setting ? "Or: " : "Fix: ") + cause.user_fix,
    ".author-fix": cause.fix,
  });
  $("details", row).hidden = cause.fix === cause.user_fix;
  const heading = cause.in_force ? "Now in force:" : (isAppendOnly ? saved : "") + advice;
  const warning = watching ? "" : "\nIt has no effect until the `stability` plugin is enabled under [hooks].";
  drawSetting($(".setting", row), heading + warning, cause.merged_setting);
  drawSetting($(".offer", row), `${saved}It goes ${configLocation}.`, saving && !isAppendOnly && appendOnly.setting);
}

function showCauses({ totals }, why) {
  const locked = `Cold turns: ${formatCount(totals.cold_turns)}. Their causes quote your prompts, so they
    need the page address that \`qmlx-plugins status\` prints. It changes at each start.`;
  const getKey = (cause) => [cause.kind, cause.code || cause.summary, cause.subject, cause.setting, cause.client];
  $("#causes").hidden = !totals.cold_turns;
  writeText($("#causes .note"), why ? "" : locked);
  syncList($("#causes ol"), "#cause", why?.causes ?? [], getKey, (row, cause) => drawCause(row, cause, why));
}

function showToday({ today: { saved_seconds: savedSeconds, lost } }) {
  const total = formatDuration(lost.reduce((sum, { seconds }) => sum + seconds, 0), 1);
  const causes = lost.map(({ kind, seconds }) => `${kind} ${formatDuration(seconds, 1)}`).join(", ");
  const loss = lost.length ? `${total} lost (${causes})` : "none lost";
  writeText($("#today"), `Today: ${formatDuration(savedSeconds, 1)} of prefill saved, ${loss}`);
}

function showWaits({ waits, started_at: startedAt }) {
  $("#waits").hidden = !waits.length;
  syncList($("#waits ul"), "#wait", waits.slice(0, SHOWN_WAITS), ({ uid }) => [startedAt, uid], (row, wait) => {
    const result = wait.first_token_seconds ? "for its first token" : "and got no token";
    fillTexts(row, {
      b: `${getClientName(wait)} waited ${formatDuration(wait.seconds, 1)} ${result} in turn ${wait.uid}.`,
      ".parts": wait.parts.map(({ seconds, summary }) => `${formatDuration(seconds, 1)}: ${summary}`).join("\n"),
    });
  });
}

function showTransforms({ ahead: { transforms } }) {
  $("#transforms").hidden = !transforms.length;
  syncList($("#transforms ul"), "#line", transforms, ({ id }) => id, (row, transform) => {
    const { client, description, hits, misses, retired, idle_tokens: idleTokens } = transform;
    const counts = `hits ${formatCount(hits)}, misses ${formatCount(misses)}, ${formatCount(idleTokens)} idle tokens`;
    writeText(row, `${client}: ${description}; ${counts}${retired ? ", retired" : ""}`);
  });
}

function showRefusals({ refusals }) {
  const draw = (row, { at, status, reason }) => writeText(row, `${formatTime(at)} HTTP ${status} ${reason}`);
  $("#refusals").hidden = !refusals.length;
  syncList($("#refusals ul"), "#line", refusals.slice(0, SHOWN_REFUSALS), ({ at }) => at, draw);
}

function describeOutcome({ outcome, reply_tokens: replied, cached_tokens, prefilled_tokens, prompt_tokens }) {
  const outcomeText = { interrupted: "Interrupted", error: "Failed", shutdown: "Shut down" }[outcome];
  if (!outcomeText || !prompt_tokens) return outcomeText ? `${outcomeText} before its prefill.` : "";
  const read = `${formatCount(cached_tokens + prefilled_tokens)} of ${formatCount(prompt_tokens)}`;
  return `${outcomeText} after ${replied ? `${formatCount(replied)} tokens of its reply` : `${read} prompt tokens`}.`;
}

function showTurns({ turns, started_at: start }) {
  const longest = Math.max(...turns.map((turn) => turn.prompt_tokens));
  $("#turns").hidden = !turns.length;
  syncList($("#turns table"), "#turn", turns, ({ uid }) => [start, uid], (row, turn) => {
    const remark = [describeOutcome(turn), turn.cause && `Cold: ${turn.cause}`].filter(Boolean).join(" ");
    fillTexts(row, {
      b: String(turn.uid),
      time: formatTime(turn.started_at),
      ".cached-count": formatCount(turn.cached_tokens),
      ".prefilled-count": formatCount(turn.prefilled_tokens),
      ".wait": formatDuration(turn.first_token_seconds),
      ".remark td": remark,
    });
    $(".remark", row).hidden = !remark;
    drawBar(row, turn.cached_tokens, turn.prefilled_tokens, longest);
  });
}

function showState(name, level) {
  writeText($("#state"), name);
  $("#state").className = level;
}

function showReport(status, why) {
  const { host, model, state } = status;
  const server = `${host.name} ${host.version}, with qmlx-plugins ${status.version}`;
  writeText($("#host"), model.name ? `${model.name} on ${server}` : server);
  showState(state.name, state.level);
  $("#paused").hidden = true;
  syncList($("#problems"), "#line", state.problems, String, (row, text) => writeText(row, `Problem: ${text}`));
  for (const part of [showTiles, showNow, showToday, showCauses, showWaits, showTransforms, showRefusals, showTurns]) part(status, why);
  $("main").hidden = false;
}

async function fetchReport(report) {
  const headers = { "X-Qmlx-Secret": location.hash.slice(1), ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(report, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  $("#unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

async function refreshPage() {
  let status, why;
  try {
    status = await fetchReport("status");
    why = status.is_owner && status.totals.cold_turns ? await fetchReport("why") : null;
  } catch {
    const locked = key ? "The server refused that API key" : "Locked";
    showState($("#unlock").hidden ? "No answer from the server" : locked, "bad");
  }
  document.body.classList.toggle("stale", why === undefined);
  if (why !== undefined) preserveScrollPosition(() => showReport(status, why));
}

$("#causes").addEventListener("click", async ({ target }) => {
  if (!target.matches("button")) return;
  await navigator.clipboard.writeText(writtenTexts.get($("code", target.parentNode)));
  writeText(target, "Copied");
  setTimeout(writeText, 2000, target, "Copy");
});

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  refreshPage();
});

for (;;) {
  if (!document.hidden) await refreshPage();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
