/* Doubly linked lists whose nodes lie in their members. A list is a ring through its own node. */
#ifndef DDP_BASE_LIST_H
#define DDP_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct list {
    struct list *next, *previous;
} list;

/* The struct whose field `member` is the node. */
#define LIST_OWNER(node, type, member) ((type *)(void *)((char *)(node) - offsetof(type, member)))

/* The body may remove `node`, and no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `node` is a name that is declared */
#define LIST_EACH(node, head)                                                                      \
    for (list *node = (head)->next, *after_##node = (node)->next; (node) != (head);                \
         (node) = after_##node, after_##node = (node)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* An empty list, or a node that is in none. */
static inline void list_init(list *self) { self->next = self->previous = self; }
static inline bool list_is_empty(const list *self) { return self->next == self; }

static inline void list_append(list *self, list *node) {
    *node = (list){self, self->previous};
    self->previous->next = node;
    self->previous = node;
}

/* Does nothing to a node that is in no list. */
static inline void list_remove(list *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

static inline void list_move(list *target, list *node) {
    list_remove(node);
    list_append(target, node);
}

#endif
