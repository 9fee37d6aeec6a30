"""A saved entry that does not fit says why in the program's own names."""


def test_a_member_of_a_dict_that_is_walked_is_named_by_its_key(job):
    source = """
        steps = {"first": torch.sin, "second": %s}
        def target(x):
            for step in steps.values():
                x = step(x)
            return x
    """
    job.run(source % "lambda x: x + 1")
    job.run(source % "lambda x: x + 2")
    assert job.traced == 1
    assert any(it.startswith("steps['second']") for it in job.said), job.said
