"""Events as Docker 29 lists them. Older engines add `id`, `status` and `from`."""


def events(story):
    """One a second, each as `action`, `action:exec` or `action:exec:code`.

    They are of the container `one`, unless `@` and another's name follow. Its id is `one-id`.
    """
    listed = []
    for second, word in enumerate(story.split(), 1000):
        told, name, *_ = *word.split("@"), "one"
        action, *about = told.split(":")
        attributes = dict(zip(("execID", "exitCode"), about, strict=False))
        actor = {"ID": f"{name}-id", "Attributes": {"name": name, **attributes}}
        listed.append({"Action": action, "timeNano": second * 10**9, "Actor": actor})
    return listed
