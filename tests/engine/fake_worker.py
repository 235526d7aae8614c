"""A worker that only keeps books. Its pages hold histories, so a wrong one changes the output."""

from collections import deque

from stateline.protocol.worker_messages import ModelRunnerOutput, TokenLogprobs

VOCABULARY = 13
ATTENTION, RECURRENT, HYBRID = (16, 0), (0, 8), (16, 8)  # tokens to a KV page, pages to a state
POISON = -1  # a token whose embedding is NaN, which spoils all that its step writes


def next_token(history):
    return hash(tuple(history)) % VOCABULARY


def seen_by(request_or_admission, tokens):
    """The tokens, each with the encoder inputs that its position is the first to see."""
    seen = list(tokens)
    for given in request_or_admission.encoder_inputs:
        if given.first_position < len(seen):
            seen[given.first_position] += VOCABULARY * given.digest[0]
    return seen


class FakeWorker:
    """Its transfers end as soon as they may start or, if `late`, only when a step awaits them."""

    def __init__(self, layout, rng, late=True):
        self.layout, self.rng, self.late = layout, rng, late
        self.host_pages, self.transfers, self.started = {}, deque(), []
        self.pages, self.new_sequences, self.kv_pages, self.tokens, self.last = {}, {}, {}, {}, {}
        self.state_pages, self.spoilt_pages, self.spoilt_rows = {}, set(), set()

    def run(self, plan):
        self.start_transfers(plan.transfers)
        self.end_transfers(plan.awaited_transfer)
        self.copy(plan.restores)
        for new in plan.new_sequences:
            self.admit(new)
        for row, first_index, pages in plan.kv_pages:
            assert first_index <= len(self.kv_pages[row])
            self.kv_pages[row][first_index:] = pages
        for row, first_index, pages in plan.state_pages:
            assert first_index == len(self.state_pages[row])
            self.state_pages[row] += pages
        result = ModelRunnerOutput({})
        for row in plan.decode_rows:
            self.decode(row, plan.query_len, result)
        for chunk in plan.chunks:
            assert chunk.token_ids and chunk.start == len(self.tokens[chunk.row])
            self.feed(chunk.row, chunk.token_ids, settled=len(chunk.token_ids) - 1)
            if chunk.samples:
                result.token_ids[chunk.row] = [self.sample(chunk.row, [])]
            assert chunk.first_logits_index >= 0 or not chunk.targets
            after = chunk.token_ids[chunk.first_logits_index :]
            result.prompt_logprobs[chunk.row] = [
                TokenLogprobs(target, after[index], 1, [], [])
                for index, target in enumerate(chunk.targets)
            ]
        result.failed = self.spoilt_rows.intersection(result.token_ids).union(
            chunk.row for chunk in plan.chunks if chunk.targets and chunk.row in self.spoilt_rows
        )
        self.last.update({row: tokens[-1] for row, tokens in result.token_ids.items()})
        self.copy(plan.saves)
        if self.started and self.rng.random() < 0.7:  # the rank that reports may be a faster one
            result.ended_transfer = self.rng.choice(self.started[-3:])
        return result

    def start_transfers(self, transfers):
        for transfer in transfers:
            assert len(set(transfer.arena_pages)) == len(set(transfer.host_pages)) > 0
            self.transfers.append(transfer)
            self.started.append(transfer.ticket)
            if not self.late:
                self.end_transfers(transfer.ticket)
            elif not transfer.to_host:  # it follows the stores, which may yet read its pages
                stores = [each.arena_pages for each in self.transfers if each.to_host]
                begun = set(transfer.arena_pages).difference(*stores)
                self.pages.update(dict.fromkeys(begun, "on its way"))

    def end_transfers(self, ticket):
        while self.transfers and self.transfers[0].ticket <= ticket:
            _, to_host, *pages = self.transfers.popleft()
            for page, host_page in zip(*pages, strict=True):
                if to_host:
                    self.host_pages[host_page] = self.pages[page], page in self.spoilt_pages
                else:
                    self.pages[page], spoilt = self.host_pages[host_page]
                    self.spoilt_pages = self.spoilt_pages - {page} | ({page} if spoilt else set())

    def copy(self, moves):
        """The real copies run side by side."""
        targets = {target for _, target in moves}
        assert len(targets) == len(moves) and not targets & {source for source, _ in moves}
        self.pages.update({target: self.pages[source] for source, target in moves})
        spoilt = {target for source, target in moves if source in self.spoilt_pages}
        self.spoilt_pages = self.spoilt_pages - targets | spoilt

    def admit(self, new):
        row = new.row
        self.new_sequences[row], self.kv_pages[row] = new, []
        self.state_pages[row] = list(new.state_pages)
        self.tokens[row] = new.token_ids[: new.position]
        encoded = sum(given.length for given in new.encoder_inputs)
        assert len(new.cross_pages) == self.layout.cross_pages(encoded)
        self.pages.update(dict.fromkeys(new.cross_pages, "encoded"))
        for given, kept in zip(new.encoder_inputs, new.cached_encoder_outputs, strict=True):
            assert not kept.filled or {self.pages[page] for page in kept.pages} == {given.digest}
            self.pages.update(dict.fromkeys(kept.pages, given.digest))

    def decode(self, row, width, result):
        """Some drafts are right, and the rest enter the memory and are taken back."""
        start, given = len(self.tokens[row]), [self.last[row]]
        room = max(min(width - 1, self.new_sequences[row].max_length - start - 2), 0)
        drafts = self.rng.randint(0, room)
        accepted = self.rng.randint(0, drafts)
        for index in range(drafts):
            given.append((self.sample(row, given) + (index >= accepted)) % VOCABULARY)
        self.feed(row, given, settled=0)
        del self.tokens[row][start + accepted + 1 :]
        result.token_ids[row] = [*given[1 : accepted + 1], self.sample(row, [])]
        if width > 1:
            result.num_drafts[row] = drafts

    def sample(self, row, more):
        return next_token(seen_by(self.new_sequences[row], self.tokens[row] + more))

    def feed(self, row, tokens, settled):
        """Checks that every page holds this row's past, and then writes to them."""
        new, start, size = (
            self.new_sequences[row],
            len(self.tokens[row]),
            self.layout.page_tokens,
        )
        self.tokens[row] += tokens
        history = seen_by(new, self.tokens[row])
        self.spread_nan(row, start, POISON in tokens)
        for index, page in enumerate(self.state_pages[row][: self.layout.tile_pages]):
            if start:
                own_index, folded, stored = self.pages[page]
                assert own_index == index and folded <= start and stored[:start] == history[:start]
            self.pages[page] = index, start + settled, history
        if self.layout.window_pages:
            self.slide(self.state_pages[row][self.layout.tile_pages :], history, start)
        for position in range(len(history) if size else 0):
            page, place = self.kv_pages[row][position // size], position % size
            if position < start:
                assert self.pages[page][place] == history[: position + 1]
            else:
                kept = self.pages[page][:place] if place else []
                self.pages[page] = [*kept, history[: position + 1]]

    def slide(self, pages, history, start):
        """The window is as long as its pages allow, beside the room for drafts."""
        size, count = self.layout.window_page_tokens, self.layout.window_pages
        window = size * count - 2 * self.layout.drafts
        for position in range(max(start + 1 - window, 0), len(history)):
            page, place = pages[position // size % count], position % size
            if position < start:
                assert self.pages[page][place] == history[: position + 1]
            else:
                kept = self.pages[page] if position >= size * count or place else {}
                self.pages[page] = {**kept, place: history[: position + 1]}

    def spread_nan(self, row, start, poisoned):
        state, kv, pages = self.state_pages[row], self.kv_pages[row], self.layout.kv_pages
        read = state[: self.layout.state_pages_at(start)] * bool(start) + kv[: pages(start)]
        state = state[: self.layout.state_pages_at(len(self.tokens[row]))]
        written = state + kv[max(pages(start + 1) - 1, 0) : pages(len(self.tokens[row]))]
        if poisoned or not self.spoilt_pages.isdisjoint(read):
            self.spoilt_rows.add(row)
            self.spoilt_pages.update(written)
        else:
            self.spoilt_rows.discard(row)
            self.spoilt_pages.difference_update(written)


def nodes_under(parent):
    for child in parent.children.values():
        yield child
        yield from nodes_under(child)
